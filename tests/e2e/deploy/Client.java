package shop;

import jakarta.servlet.annotation.WebServlet;
import jakarta.servlet.http.*;
import java.io.IOException;

/** Says who Tomcat takes the client to be. */
@WebServlet(value = "/static/client", loadOnStartup = 1)
public class Client extends HttpServlet {
    @Override
    protected void service(HttpServletRequest request, HttpServletResponse response) throws IOException {
        response.getWriter().printf("%s %s %s", request.getRemoteAddr(), request.getRequestURL(), request.getHeader("X-Forwarded-Host"));
    }
}
